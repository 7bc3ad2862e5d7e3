"""The model: its weights, its passes and its saved forms."""

from ilora_core.model.downloads import forbid_unasked_downloads

forbid_unasked_downloads()  # here, so that it comes before any model is loaded, in either study
