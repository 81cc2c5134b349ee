"""Device profiles whose times are easy to work out."""

import json

# No launch cost, free arithmetic, and a microsecond for each 8000 bytes: an elementwise op on
# 1000 float32 values takes 1 µs.
PLAIN = {
    "format": 1,
    "name": "plain",
    "launch_us": 0,
    "memory_gb_per_s": 8,
    "tflops": {"bfloat16": 1e9, "float32": 1e9},
}


def write_profile(folder, **changes):
    path = folder / "device.json"
    path.write_text(json.dumps(PLAIN | changes))
    return path


def names(report):
    return [event.name for event in report.events]


def timeline(report):
    return [
        (x.name, x.stream, round(x.start_us, 6), round(x.duration_us, 6)) for x in report.events
    ]
