# Published: ImageNet with instances and classes at 64 px.
extends: imagenet-64
conditional: true
features: {extractor: resnet50}
