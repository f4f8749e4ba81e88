# The public names. Type checkers read this file, and so does the package when it is imported.
from .calibration.calibrate import calibrate as calibrate
from .capturing.capture import capture as capture
from .capturing.capture import capture_prompts as capture_prompts
from .errors import BackendError as BackendError
from .errors import DegenerateError as DegenerateError
from .errors import FileWarning as FileWarning
from .errors import InputError as InputError
from .files.examples import example_pairs as example_pairs
from .files.labelled import Labelled as Labelled
from .files.pairs import load_pairs as load_pairs
from .files.pairs import load_word_pairs as load_word_pairs
from .files.prompts import load_prompts as load_prompts
from .files.saved import load as load
from .files.saved import load_activations as load_activations
from .fitting.fit import fit as fit
from .fitting.scoring import score as score
from .fitting.sweep import sweep as sweep
from .generation.generate import generate as generate
from .geometry.causal import CausalGeometry as CausalGeometry
from .geometry.compare import compare as compare
from .geometry.plot import plot_similarity as plot_similarity
from .steering.edits import Ablate as Ablate
from .steering.edits import Add as Add
from .steering.edits import Cap as Cap
from .steering.steer import steer as steer
from .sweeps.concepts import sweep_concepts as sweep_concepts
from .training.evaluate import evaluate as evaluate
from .training.optimize import optimize as optimize
from .training.train import train as train
from .values.activations import Activations as Activations
from .values.activations import PromptActivations as PromptActivations
from .values.pairs import Pair as Pair
from .values.pairs import PairSet as PairSet
from .values.vector import SteeringVector as SteeringVector

__version__: str
