description: Draws a picture's codes from left to right (Ramesh et al. 2021)
wiring: encoder-decoder
writer: {}
fusion_layers: 0
vision: {backbone: codebook, pretrained: false, frozen: false}
tasks: [text_to_image]

pretrain:
  mix:
    codebook: {task: text_to_image, objectives: {reconstruction: 1}}

finetune:
  mix:
    pictures: {task: text_to_image, objectives: {drawing: 1}}

sizes:
  tiny:
    vision: {image_size: 32, grid: 4}
    codes: {channels: 48}
    text: {layers: 3, max_tokens: 32}
    width: 64
    # With four heads it mixes up the things of a text.
    heads: 8
    pretrain: {steps: 6000, batch_size: 16, learning_rate: 3e-3}
    finetune: {steps: 4000, batch_size: 32, learning_rate: 4e-3, weight_decay: 0.2}

  small:
    vision: {image_size: 64, grid: 8}
    text: {layers: 4, max_tokens: 32}
    width: 128
    decoding: {temperature: 1}
    pretrain: {steps: 3000, batch_size: 32, learning_rate: 2e-3}
    finetune: {steps: 3000, max_epochs: 10, batch_size: 32, learning_rate: 2e-3}

  base:
    vision: {image_size: 256, grid: 32}
    codes: {levels: [8, 8, 8, 4, 4], channels: 256}
    text: {layers: 12, max_tokens: 256}
    width: 768
    heads: 12
    expansion: 4
    decoding: {temperature: 1}
    pretrain: {steps: 300000, batch_size: 64, learning_rate: 1e-4}
    finetune: {steps: 430000, batch_size: 64, micro_batch_size: 8, learning_rate: 4.5e-4}
