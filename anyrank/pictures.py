"""The public API for trainers of pictures. See docs/api.md."""

from typing import TYPE_CHECKING

from anyrank import lazy

if TYPE_CHECKING:
    from common.pictures.data.balance import Drawing as Drawing
    from common.pictures.data.dataset import (
        PictureBatch as PictureBatch,
        Pictures as Pictures,
        open_pictures as open_pictures,
    )
    from common.pictures.data.settings import PictureSettings as PictureSettings
    from common.pictures.diffaugment import diff_augment as diff_augment
    from common.pictures.sampling.animation import save_animation as save_animation
    from common.pictures.sampling.output import (
        grid_of as grid_of,
        save_grid as save_grid,
        save_picture as save_picture,
        write_samples as write_samples,
    )
    from common.pictures.sampling.sampler import (
        Calling as Calling,
        Inputs as Inputs,
        Portable as Portable,
        Sampler as Sampler,
        Subject as Subject,
        class_names_of as class_names_of,
    )
    from common.pictures.trainer import (
        PictureRunSettings as PictureRunSettings,
        PictureTrainer as PictureTrainer,
    )

lazy.attach(__name__)
