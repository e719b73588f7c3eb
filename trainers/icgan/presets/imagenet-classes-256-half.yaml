# Published: ImageNet with instances and classes at 256 px, with narrower networks.
extends: imagenet-256-half
conditional: true
features: {extractor: resnet50}
