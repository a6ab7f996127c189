description: Draws by hiding a picture's least certain codes and predicting them again (Cho et al. 2020)
extends: dall-e
wiring: co-attention
writer: null
shared_attention: true

sizes:
  tiny:
    text: {layers: 1}
    heads: 4
    fusion_layers: 2
    dropout: 0
    decoding: {refinements: 16}
    finetune: {steps: 2500}
  small:
    text: {backbone: sentence-transformers/all-MiniLM-L6-v2, layers: 6, frozen_layers: 6}
    fusion_layers: 2
    finetune: {steps: 1000}
  base:
    vision: {grid: 8}
    text: {backbone: google-bert/bert-base-uncased, layers: 9, max_tokens: 20}
    image_layers: 5
    fusion_layers: 5
    finetune: {steps: 100000, batch_size: 920, micro_batch_size: null, learning_rate: 1e-4}
