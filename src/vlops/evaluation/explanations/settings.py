"""Which models judge explanations, and how much work they are given."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from vlops.core.settings import Settings


class StudySettings(Settings):
    """Each model is a name on the Hugging Face Hub, or a folder."""

    # NLX-GPT's threshold for a right answer goes with this model and layer.
    scorer: str = "distilbert/distilbert-base-uncased"
    scorer_layer: PositiveInt = 5

    # Explain-predict's classifier. With no steps, it is left out.
    predictor: str = "distilbert/distilbert-base-uncased"
    steps: NonNegativeInt = 1000
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat = 2e-5
    seed: int = Field(0, ge=0, lt=2**32)

    # The attack's CLIP or SigLIP, and its Sentence-BERT, which must be one that pools by the mean.
    retriever: str = "google/siglip-base-patch16-224"
    embedder: str = "sentence-transformers/all-mpnet-base-v2"
    # In each direction. With none, the attack is left out.
    queries: NonNegativeInt = 100
    # The most that it retrieves from. It takes the nearest 15.
    photos: int = Field(1000, ge=15)
    questions: int = Field(1000, ge=15)
