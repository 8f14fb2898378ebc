# Replay of a Llama 3.1 70B decode step for one request of 4096 tokens on 8 GPUs, with the megakernel.
# fabricsim capture llama-3.1-70b --tp 8 --batch 1 --precision fp8
kind: replay
trace: traces/llama-70b-one-request.trace.json
