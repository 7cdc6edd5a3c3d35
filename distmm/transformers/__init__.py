"""Runs the models of Hugging Face transformers through distmm. See docs/adoption.md."""

from distmm.transformers.registries import disable, enable

__all__ = ["disable", "enable"]
