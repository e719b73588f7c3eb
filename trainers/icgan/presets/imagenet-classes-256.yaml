# Published: ImageNet with instances and classes at 256 px.
extends: imagenet-256
conditional: true
features: {extractor: resnet50}
