description: One set of weights for detection, questions and text (Hu and Singh 2021)
wiring: encoder-decoder
fusion_layers: 0
queries: {task_embeddings: true}
tasks: [detection, vqa, entailment, choice, text]

pretrain: {phases: []}

finetune:
  max_gradient_norm: 0.1
  weight_decay: 1e-4
  mix:
    detection: {task: detection, objectives: {detecting: 1}}
    vqa: {task: vqa, objectives: {answering: 1}}
    entailment: {task: entailment, objectives: {classifying: 1}}
    choice: {task: choice, objectives: {choosing: 1}}
    text: {task: text, objectives: {classifying_text: 1}}

sizes:
  tiny:
    vision: {backbone: test_resnet, pretrained: false, frozen: false, image_size: 64}
    text: {layers: 1, max_tokens: 40}
    width: 64
    image_layers: 1
    queries: {layers: 2, things: 6}
    dropout: 0
    finetune: {steps: 2500, batch_size: 32, learning_rate: 2e-3}

  small:
    vision: {backbone: facebook/detr-resnet-50, image_size: 256}
    text: {backbone: sentence-transformers/all-MiniLM-L6-v2, layers: 6, frozen_layers: 3, max_tokens: 64}
    width: 256
    heads: 8
    expansion: 8
    image_layers: 6
    queries: {start: facebook/detr-resnet-50, layers: 6}
    dropout: 0
    finetune:
      steps: 900
      max_epochs: 3
      batch_size: 16
      learning_rate: 5e-4
      pretrained_rate: 0.3
      mix: {detection: {weight: 0.2}}

  base:
    vision: {backbone: facebook/detr-resnet-50, frozen: false, image_size: 800}
    text: {backbone: google-bert/bert-base-uncased, layers: 12, max_tokens: 128}
    width: 256
    heads: 8
    expansion: 8
    image_layers: 6
    queries: {start: facebook/detr-resnet-50, layers: 6, width: 768, answers: 25}
    finetune:
      steps: 500000
      batch_size: 64
      learning_rate: 5e-5
      warmup: 0.004
      augment: {flip: true, crop: true}
      mix:
        detection: {weight: 0.27}
        vqa: {weight: 0.26}
        entailment: {weight: 0.12}
        choice: {weight: 0.12}
        text: {weight: 0.35}
