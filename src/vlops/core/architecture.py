"""What a model is made of."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from vlops.core.settings import Settings

# In place of a backbone: one linear layer over square patches of pixels.
PATCHES = "patches"
# In place of a backbone: the codes that a model draws pictures with.
CODEBOOK = "codebook"


class Regions(Settings):
    # A DETR model, by name or folder. With none, the cells of the backbone's map are the regions.
    detector: str | None = "facebook/detr-resnet-50"
    # The detections that score above 0.2 are kept, but no fewer and no more than this.
    least: PositiveInt = 10
    most: PositiveInt = 100


class Vision(Settings):
    # A timm or transformers model: its name on the Hugging Face Hub, or its folder.
    backbone: str
    # If false, `backbone` names a timm architecture, which starts from random weights.
    pretrained: bool = True
    # A frozen backbone runs once per image, and training reads its stored features.
    frozen: bool = True
    image_size: PositiveInt = 224
    # Average the backbone's map down to this many cells a side.
    grid: PositiveInt | None = None
    # Whether the first token is the backbone's own pooled output, such as SigLIP's embedding.
    pooled: bool = False
    # If set, the model reads regions with their boxes, and not a grid.
    regions: Regions | None = None

    @property
    def detector(self) -> str | None:
        return self.regions.detector if self.regions else None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.frozen and not self.pretrained:
            raise ValueError("a backbone that is not pretrained cannot be frozen")
        if self.regions and self.regions.least > self.regions.most:
            raise ValueError("regions.least cannot be above regions.most")
        linear = self.backbone == PATCHES
        if linear and (self.pretrained or not self.grid or self.image_size % self.grid):
            raise ValueError("patches need `pretrained: false` and a grid that divides image_size")
        if self.backbone == CODEBOOK:
            side, rest = divmod(self.image_size, self.grid or self.image_size + 1)
            if self.pretrained or rest or side.bit_count() != 1:
                raise ValueError(
                    "a codebook needs `pretrained: false`, and image_size must be its grid times "
                    "a power of two"
                )
        return self


class Text(Settings):
    # A BERT or RoBERTa model, or a writer's GPT-2, by name or folder. With none, words and
    # weights are learned from the data.
    backbone: str | None = None
    layers: NonNegativeInt
    # This many of the lowest layers, and the word embeddings with them, are not trained.
    frozen_layers: NonNegativeInt = 0
    max_tokens: int = Field(48, ge=4)


class Queries(Settings):
    """A decoder in which each query finds one thing, or answers."""

    # A DETR model to start from, by name or folder.
    start: str | None = None
    layers: PositiveInt
    # If set, the decoder is this wide, and not as wide as the encoder.
    width: PositiveInt | None = None
    # How many queries look for things. With `cells`, each cell of the image is one.
    things: PositiveInt | Literal["cells"] = 100
    # A square of the backbone's cells with this side is read as one cell, and nothing is averaged.
    merge: PositiveInt = 1
    # How many each task that chooses an answer has. The first gives it.
    answers: PositiveInt = 1
    # Whether the tasks have one decoder between them.
    shared: bool = True
    # Whether each encoder also reads a learned vector that says what the task is.
    task_embeddings: bool = False


class Writer(Settings):
    """The text layers are a decoder, which writes a token at a time."""

    # With `seen`, it writes only tokens that its training texts have, which is quicker.
    vocabulary: Literal["all", "seen"] = "all"
    # It first reads the names of the concepts that it finds in the image, up to this many tokens.
    concepts: NonNegativeInt = 0


class Codes(Settings):
    """A cell's code is a few digits, each with this many levels."""

    levels: list[Annotated[int, Field(ge=2)]] = Field([5, 5, 5, 5], min_length=1)
    # Of the convolutions between pixels and codes.
    channels: int = Field(64, ge=4)


class Architecture(Settings):
    # How the two meet: text reads the image, one stack reads both, each reads the other, or a
    # decoder reads them.
    wiring: Literal["towers", "joint", "co-attention", "encoder-decoder"]
    vision: Vision
    text: Text
    # The encoder-decoder wiring has one of these two.
    queries: Queries | None = None
    writer: Writer | None = None
    codes: Codes = Codes()
    # A text backbone brings its own width and number of heads.
    width: PositiveInt = 128
    heads: PositiveInt = 4
    # How many times wider the feed-forward layers are, in stacks that do not start from BERT's.
    expansion: PositiveInt = 2
    image_layers: NonNegativeInt = 0
    fusion_layers: NonNegativeInt
    # If set, each modality has its own feed-forward layers, but in this many top layers.
    joint_expert_layers: NonNegativeInt | None = None
    # Whether co-attention's two directions have the same weights.
    shared_attention: bool = False
    pooling: Literal["mean", "first", "product"] = "mean"
    # Whether the name of each region's class is read too.
    tags: bool = False
    # Without a detector, cells are sorted into this many classes.
    visual_codes: int = Field(256, ge=2)
    embedding_width: PositiveInt = 256
    # If set, each word is also compared with the cells of the image, in a space this wide.
    word_width: PositiveInt | None = None
    # If set, the model keeps this many training embeddings of each kind, and marks down the
    # matches of an image or text that lies close to many of them.
    references: int | None = Field(None, ge=16)
    dropout: float = Field(0.1, ge=0, lt=1)
    feature_dropout: float = Field(0, ge=0, lt=1)
    max_labels: PositiveInt = 3129

    @property
    def aligned(self) -> bool:
        """Whether both towers are those of one CLIP or SigLIP checkpoint."""
        return self.vision.pretrained and self.vision.backbone == self.text.backbone

    @property
    def stores_texts(self) -> bool:
        """Whether training reads a frozen text tower's outputs from the store."""
        return self.aligned and self.vision.frozen

    @property
    def draws(self) -> bool:
        return self.vision.backbone == CODEBOOK

    @property
    def checkpoints(self) -> list[str]:
        """The pretrained models that it starts from."""
        vision = self.vision
        names = (vision.backbone if vision.pretrained else None, vision.detector)
        start = self.queries.start if self.queries else None
        return list(dict.fromkeys(filter(None, (*names, self.text.backbone, start))))

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        if self.wiring in ("joint", "co-attention") and not self.fusion_layers:
            raise ValueError(f"the {self.wiring} wiring needs fusion_layers")
        if self.joint_expert_layers is not None and self.wiring != "joint":
            raise ValueError("joint_expert_layers needs the joint wiring")
        if (self.joint_expert_layers or 0) > self.fusion_layers:
            raise ValueError("joint_expert_layers cannot be above fusion_layers")
        if self.pooling == "product" and self.wiring not in ("joint", "co-attention"):
            raise ValueError("product pooling needs the joint or co-attention wiring")
        additions = (self.fusion_layers, self.image_layers, self.text.layers, self.word_width)
        if self.aligned and any((*additions, self.tags, self.vision.regions, self.vision.grid)):
            raise ValueError(
                "a CLIP or SigLIP checkpoint gives one embedding for each image and text, and no "
                "layers, regions or tags can be added to it. Start from the clip recipe"
            )
        return self

    @model_validator(mode="after")
    def _decoder_fits(self) -> Self:
        decoders = sum(one is not None for one in (self.queries, self.writer))
        if decoders != (self.wiring == "encoder-decoder"):
            raise ValueError("the encoder-decoder wiring, and no other, has `queries` or `writer`")
        if (decoders or self.draws) and (self.aligned or self.tags or self.vision.regions):
            raise ValueError("a model that decodes or draws reads a grid, with no regions or tags")
        if self.queries and (self.queries.width or self.width) % (4 * self.heads):
            raise ValueError("with queries, each width must be a multiple of four times heads")
        if self.writer and (self.fusion_layers or not self.text.layers):
            raise ValueError("a writer's layers are text.layers, and it has no fusion_layers")
        if self.writer and self.writer.concepts and not self.vision.frozen:
            raise ValueError("writer.concepts needs a frozen backbone")
        if self.draws and (self.queries or self.wiring == "towers"):
            raise ValueError("a codebook needs a writer, or the joint or co-attention wiring")
        return self
