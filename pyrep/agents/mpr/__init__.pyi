from .config import Config as Config
from .config import configure as configure
from .model import Agent as Agent
from .runs import evaluate as evaluate
from .runs import load as load
from .runs import resume as resume
from .runs import train as train
from .scores import summarise as summarise
