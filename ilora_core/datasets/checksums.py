"""What a download must hash to, wherever that is known: the first 128 bits of SHA-256."""

# COCO's own address has no https. This is the Amazon S3 bucket behind it.
COCO = "https://s3.amazonaws.com/images.cocodataset.org/annotations/annotations_trainval2017.zip"
# Of a whole file, by its address.
FILES = {
    "https://people.eecs.berkeley.edu/~hendrycks/data.tar": "bec563ba4bac1d6aaf04141cd7d1605d",
    COCO: "113a836d90195ee1f884e704da6304df",
}
# Of the unpacked files that match a pattern, joined in the order of their names. GitHub does not
# promise that the archive of a commit keeps its bytes.
CONTENTS = {
    "bbh": {"cot-prompts/*.txt": "d1b9ed8527ebd64ef78c4107ad141373"},
    "piqa": {"valid*": "8b156af3fe45c75f316bac0ca41a5056"},
    "olora": {
        "COPA/COPA/[lt]*.json": "89de28ab3d0c2f7c360056dcdc3a71cb",
        "NLI/CB/[lt]*.json": "bf8c6a123ee9487718eb5cfb65724490",
        "NLI/RTE/[lt]*.json": "c90a929c312f8ebb8b57a22b9369f8ec",
        "SC/SST-2/[lt]*.json": "c4c55ab4cbe34059bab1bacc3200d03f",
        "SC/amazon/[lt]*.json": "124e4e36fc97e9cb79f67859fcf7129b",
        "TC/agnews/[lt]*.json": "f6813293b45f92ad204a7d1abe8b0a7d",
        "TC/dbpedia/test.json": "971c1a298668385042ce02b67444e1d4",
        "WiC/WiC/[lt]*.json": "9c1c9a9a5e8ac725f20ab046685dd169",
    },
    "superni": {
        "task002_*/t*.json": "b50482a359ee88a94f9d869b24251d98",
        "task073_*/t*.json": "010e7bf581faf29ae66e04e56144f4b4",
        "task1290_*/t*.json": "13fb3a9669a44f16b8a522ba587a5e1d",
        "task1510_*/t*.json": "cd776243f20d70571df9e70d8154028c",
        "task1572_*/t*.json": "68e4bcaec6bb09dcb9d72f645d6cb63a",
        "task1590_*/t*.json": "d7fc1376ed6ffa4c57c4a2cc077afc39",
        "task1687_*/t*.json": "a2bcadd7a7a0ff168ccbd351966724a3",
        "task1729_*/t*.json": "c09af3f5a9b66e0cf11feafd1182be06",
        "task181_*/t*.json": "194c253b67352fc344cf7f1952fc2134",
        "task363_*/t*.json": "7c04452efee9dd47b76d054916da07f4",
        "task511_*/t*.json": "35b940a868efee5bdbedaef58e98e1cc",
        "task591_*/t*.json": "30e6781803c8cb98eaf875263462cb65",
        "task639_*/t*.json": "ffd2916d9eefb9b4f7b387be0703994a",
        "task748_*/t*.json": "862f0c16c00face4113f71325b4d977d",
        "task875_*/t*.json": "de014236f7a331ec4a8e9cf48e46ced8",
    },
}
