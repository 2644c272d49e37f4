"""pycocotools as the judge of calib's mAP."""

import numpy as np

from tests.support import require


def entries(image, corners, classes, **columns):
    """Boxes as COCO lists them. `columns` have one value a box."""
    return [
        {
            "image_id": image,
            "category_id": int(label),
            "bbox": [float(each) for each in (*box[:2], *(box[2:] - box[:2]))],
            "area": float(np.prod(box[2:] - box[:2])),
            "iscrowd": 0,
            **{key: values[row].item() for key, values in columns.items()},
        }
        for row, (box, label) in enumerate(zip(corners, classes, strict=True))
    ]


def document(images, annotations, categories):
    """`images` maps each file's name to its width and height."""
    return {
        "info": {},
        "images": [
            {"id": number, "file_name": name, "width": width, "height": height}
            for number, (name, (width, height)) in enumerate(images.items())
        ],
        "categories": [{"id": number, "name": f"thing {number}"} for number in categories],
        "annotations": [{**each, "id": number} for number, each in enumerate(annotations, start=1)],
    }


def judged(labels, detections):
    coco = require("pycocotools.coco").COCO()
    coco.dataset = labels
    coco.createIndex()
    result = require("pycocotools.cocoeval").COCOeval(coco, coco.loadRes(detections), "bbox")
    result.evaluate()
    result.accumulate()
    result.summarize()
    return result
