# Published: ImageNet with instances and classes at 128 px.
extends: imagenet-128
conditional: true
features: {extractor: resnet50}
