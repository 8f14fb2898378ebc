# 8 MI325X in a full mesh with no switch. With more `gpus`, servers are joined by RoCE.
extends: mi300x
accelerator: mi325x
