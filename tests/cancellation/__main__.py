"""`python -m tests.cancellation` runs the sweep, and prints how many points it cancelled at."""

from collections import Counter

from .catalogue import SCENARIOS
from .harness import MODES, WAYS, sweep
from .loops import BACKENDS

points = Counter()
for mode in MODES:
    points[mode] = sum(sweep(scenario, *mode) for scenario in SCENARIOS.values())

print("| Loop |", " | ".join(WAYS), "|")
print("|---|" + "--:|" * len(WAYS))
for backend in BACKENDS:
    print(f"| {backend} |", " | ".join(str(points[backend, way] or "") for way in WAYS), "|")
print(f"\n{points.total():,} cancellation points in {len(SCENARIOS)} scenarios")
