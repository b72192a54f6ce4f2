"""`RayflowCallback`, for the `pytorch_lightning` package."""

from pytorch_lightning import Callback

from rayflow.integrations.lightning_hooks import LightningHooks


class RayflowCallback(LightningHooks, Callback):  # type: ignore[misc]
    __doc__ = LightningHooks.__doc__
