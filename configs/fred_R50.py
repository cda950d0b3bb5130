"""The paper's network with this project's recipe, which needs no pretrained file."""

from .common.data import data, dataloader
from .common.model import model
from .common.train import lr_multiplier, optimizer, test, train
