"""The table estimators beside boosted trees and RealMLP: ``python -m benchmarks.tables``."""
