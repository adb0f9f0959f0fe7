"""Callbacks of which a Trainer has one of a kind. Users need not list them: whatever needs one first makes it."""

from typing import ClassVar, Self

from lightning.pytorch import Callback, Trainer


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The Trainer's callbacks, which Lightning documents but does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Give the Trainer a new list. Changing the old one would upset the hook that is iterating over it."""
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


class Helper(Callback):
    """Helpers run before all other callbacks, in the order of ``position``."""

    position: ClassVar[int]

    @classmethod
    def find(cls, trainer: Trainer) -> Self | None:
        """The Trainer's helper of this kind, if it has one."""
        return next((callback for callback in callbacks_of(trainer) if isinstance(callback, cls)), None)

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """The Trainer's helper of this kind, added if need be. Call it first in ``setup``, before state is loaded."""
        helper = cls.find(trainer)
        if helper is None:
            helper = cls()
            set_callbacks(trainer, [helper, *callbacks_of(trainer)])
            cls.put_first(trainer)
        return helper

    @staticmethod
    def put_first(trainer: Trainer) -> None:
        """Move the helpers to the front, wherever they were listed."""
        callbacks = callbacks_of(trainer)
        set_callbacks(trainer, sorted(callbacks, key=lambda c: c.position if isinstance(c, Helper) else 1000))
