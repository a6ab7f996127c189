# The models that `vlops run` trains. Each starts from a recipe in models/, and may override any
# of its settings, as in `finetune: {data: [photos], learning_rate: 1e-4}`.
models:
  example:
    recipe: albef
    size: small
