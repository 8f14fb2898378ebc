"""A fabric simple enough to work out by hand, and what a 4 KiB pair takes on it."""

PAIR = {"name": "pair", "kind": "traffic", "pattern": "pair", "size": "4 KiB"}
LATENCY = "fabric.switch.latency"
SCRIPT = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1>"
FORMULA = "=cmd()"


def plain(name="plain", gpus=4, **fabric):
    return {
        "name": name,
        "gpus": gpus,
        "fabric": {
            "link": {"rate": "100 Gb/s", "latency": "50 ns"},
            "switch": {"latency": "250 ns"},
            "endpoint": {"latency": "100 ns"},
            "framing": {"overhead": "64 B", "max_payload": "4096 B"},
        }
        | fabric,
    }


def pair_s(switch_ns=250, endpoint_ns=100, overhead_bytes=64, gbps=100):
    """One packet through one cut-through switch."""
    return (2 * endpoint_ns + 2 * 50 + switch_ns + (4096 + overhead_bytes) * 8 / gbps) * 1e-9
