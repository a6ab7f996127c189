description: One decoder writes an answer and its reason, a caption or a translation (Sammani et al. 2022)
wiring: encoder-decoder
writer: {}
fusion_layers: 0
tasks: [captioning, explanation, translation]

pretrain:
  mix:
    captions: {task: captioning, objectives: {writing: 1}}
    concepts: {task: concepts, weight: 0, objectives: {concepts: 1}}

finetune:
  mix:
    captioning: {task: captioning, objectives: {writing: 1}}
    explanation: {task: explanation, objectives: {writing: 1, writing_answers: 0}}
    translation: {task: translation, objectives: {writing: 1}}
    concepts: {task: concepts, objectives: {concepts: 1}}

sizes:
  tiny:
    vision: {backbone: test_resnet, pretrained: false, frozen: false, image_size: 64}
    text: {layers: 2, max_tokens: 32}
    width: 64
    dropout: 0
    pretrain: {steps: 400, batch_size: 32, learning_rate: 3e-3}
    finetune:
      steps: 1500
      batch_size: 32
      learning_rate: 3e-3
      mix: {explanation: {weight: 5, objectives: {writing_answers: 0.3}}}

  small:
    vision: {backbone: google/siglip-base-patch16-224, pooled: true, grid: 7}
    text: {backbone: distilbert/distilgpt2, layers: 6, frozen_layers: 3, max_tokens: 40}
    writer: {vocabulary: seen}
    dropout: 0
    decoding: {beams: 3}
    pretrain: {steps: 900, max_epochs: 2, batch_size: 32, learning_rate: 6e-4, pretrained_rate: 0.3}
    finetune:
      steps: 300
      max_epochs: 2
      batch_size: 32
      learning_rate: 3e-4
      pretrained_rate: 0.5
      mix: {explanation: {objectives: {writing_answers: 1}}}

  base:
    vision: {backbone: google/siglip-base-patch16-224, pooled: true}
    text: {backbone: distilbert/distilgpt2, layers: 6, max_tokens: 70}
    pretrain: {steps: 200000, max_epochs: 30, batch_size: 576, learning_rate: 1e-4, warmup: 0, weight_decay: 0}
    finetune: {steps: 200000, max_epochs: 30, batch_size: 32, learning_rate: 1e-5, warmup: 0, weight_decay: 0}
