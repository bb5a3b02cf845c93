"""The loss as a law in model size and training tokens."""

from rungwise.fit.loss.law import LOSS_LAWS, Allocation, Cell, LossFit, fit_loss
from rungwise.fit.loss.repetition import fit_repetition
from rungwise.fit.loss.trust import HeldOut

__all__ = ["LOSS_LAWS", "Allocation", "Cell", "HeldOut", "LossFit", "fit_loss", "fit_repetition"]
