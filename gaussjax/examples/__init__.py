"""Programs to run as `python -m gaussjax.examples.NAME`; they need the `examples` extra."""
