from .adapters.cotta import CoTTAAdapter, CoTTATrainingAdapter
from .adapters.mean_teacher import MeanTeacherAdapter
from .adapters.one_shot import OneShotAdapter
from .adapters.self_training import SelfTrainingAdapter
from .adapters.supervised import SupervisedAdapter
from .adapters.tent import TentAdapter
from .adapters.test_time import TestTimeAdapter
from .adapters.two_view import TwoViewAdapter
from .backbones.pass_through import PassThroughBackbone
from .backbones.resnet import DeepLabV2ResNet
from .backbones.style_mix_resnet import StyleMixResNet
from .heads.deeplabv2 import DeepLabV2Head
from .heads.entropy_fusion import EntropyFusionHead
from .losses.consistency import TransformConsistencyLoss
from .losses.ppm import PPMWeightedCrossEntropyLoss
