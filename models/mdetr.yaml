description: A detector that finds what a text names (Kamath et al. 2021)
wiring: encoder-decoder
tasks: [grounding, referring, segmentation, open_detection, vqa]

pretrain:
  max_gradient_norm: 0.1
  weight_decay: 1e-4
  augment: {join: 3}
  mix:
    sentences: {task: grounding, objectives: {grounding: 1}}

finetune:
  max_gradient_norm: 0.1
  weight_decay: 1e-4
  mix:
    grounding: {task: grounding, objectives: {grounding: 1}}
    referring: {task: referring, objectives: {referring: 1}}
    segmentation: {task: segmentation, objectives: {segmenting: 1}}
    open_detection: {task: open_detection, objectives: {grounding: 1}}
    vqa: {task: vqa, objectives: {answering: 1}}

sizes:
  tiny:
    vision: {backbone: test_resnet, pretrained: false, frozen: false, image_size: 64}
    text: {layers: 1, max_tokens: 32}
    width: 64
    fusion_layers: 1
    queries: {layers: 1, things: cells}
    dropout: 0
    pretrain: {steps: 400, batch_size: 32, learning_rate: 2e-3}
    finetune: {steps: 1500, batch_size: 32, learning_rate: 2e-3}

  small:
    vision: {backbone: facebook/dinov2-small}
    text: {backbone: sentence-transformers/all-MiniLM-L6-v2, layers: 2, frozen_layers: 2, max_tokens: 128}
    width: 192
    heads: 6
    fusion_layers: 2
    queries: {layers: 1, things: cells, merge: 2}
    dropout: 0
    pretrain: {steps: 5000, max_epochs: 10, batch_size: 16, learning_rate: 1e-3}
    finetune: {steps: 500, max_epochs: 10, batch_size: 16, learning_rate: 3e-4}

  base:
    vision: {backbone: facebook/detr-resnet-50, frozen: false, image_size: 800}
    text: {backbone: FacebookAI/roberta-base, layers: 12, max_tokens: 255}
    width: 256
    heads: 8
    expansion: 8
    fusion_layers: 6
    queries: {start: facebook/detr-resnet-50, layers: 6}
    pretrain:
      steps: 800000
      max_epochs: 40
      batch_size: 64
      learning_rate: 1e-4
      pretrained_rate: 0.5
      warmup: 0.01
      augment: {crop: true}
    finetune: {steps: 50000, max_epochs: 5, batch_size: 64, learning_rate: 1e-4, pretrained_rate: 0.1}
