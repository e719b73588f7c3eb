"""The keys that IC-GAN's JSON configs add to BigGAN's."""

from anyrank import Layer
from common.foreign.configs import FlatConfig

_EXTRACTORS = {"classification": "resnet50", "selfsupervised": "dinov2"}
_STRATEGIES = {
    "instance_balance": "instance",
    "center_balance": "instance",
    "nnclass_balance": "neighbour",
}


def instance_settings(get: FlatConfig) -> Layer:
    extractor = get.choice("feature_extractor", _EXTRACTORS)
    get.notices.append(
        f"Notice: training extracts {extractor} features. For the original's own, "
        "set features.extractor=file and features.path."
    )
    strategy = get.choice("which_knn_balance", _STRATEGIES)
    width = get("shared_dim_feat", 2048)
    clusters, random = get("kmeans_subsampled", -1), get("n_subsampled_data", -1)
    # longtail_gen and custom_distrib_gen concern models without instances.
    balanced = "tempered" if get("custom_distrib_gen") else "balanced"
    usual = "data" if strategy == "instance" else "balanced"
    return {
        "classes.fake": balanced if get("use_balanced_sampler") else usual,
        "features.extractor": extractor,
        "features.size": None,
        "features.mirror": get("feature_augmentation"),
        "features.embedding": width if get("G_shared_feat") else 0,
        "instances.neighbours": get("k_nn", 50),
        "instances.strategy": strategy,
        "instances.keep": next((count for count in (clusters, random) if count > 0), 1000),
        "instances.selection": "random" if random > 0 >= clusters else "kmeans",
        "instances.train_on_kept": max(clusters, random) > 0,
    }
