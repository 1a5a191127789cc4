"""The former home of `read_target_model`."""

from pipeline.drafters.target import read_target_model

__all__ = ["read_target_model"]
