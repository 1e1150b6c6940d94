"""Rivloom's own operators, for the work around a network. `docs/signals.md` defines each."""

from rivloom.frontends.onnx.domains import colour, filters, geometry, spectra  # noqa: F401
