"""Runs a module's `forward` as native programs. See "Fused blocks" in docs/architecture.md."""

# Importing them registers their rules.
from tilemul.torch._fusion import (  # noqa: F401
    _attention_rule,
    _convolution_rules,
    _creation_rules,
    _elementwise_rules,
    _fast_path_rules,
    _layer_rules,
    _product_rules,
    _row_rules,
    _view_rules,
)
