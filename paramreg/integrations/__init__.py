"""What paramreg does for the sake of other libraries, in a module for each library.

The optimizer imports the workarounds, so they must not import it, and this file imports nothing.
Every call to one names its module, as in ``timm.unwrap(...)``, so a search finds them all.
``hugging_face`` is the exception: users import it, and it builds an optimizer.
"""
