"""`RayflowCallback`, for the `lightning` package."""

from lightning.pytorch import Callback

from rayflow.integrations.lightning_hooks import LightningHooks


class RayflowCallback(LightningHooks, Callback):  # type: ignore[misc]
    __doc__ = LightningHooks.__doc__
