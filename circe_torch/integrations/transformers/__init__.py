"""Fine-tuning with Hugging Face's `Trainer`. It needs the extra `circe-torch[transformers]`."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "InvariantTrainer needs transformers: pip install 'circe-torch[transformers]'"
    ) from error

from circe_torch.integrations.transformers.trainer import InvariantTrainer

__all__ = ["InvariantTrainer"]
