"""A Detectron2 `Visualizer` for oriented boxes; this package's only use of Detectron2."""

from typing import Any

import cv2
import numpy as np
from detectron2.utils.visualizer import VisImage, Visualizer

from fred.structures.detections import Detections
from fred.visualization.boxes import draw_boxes


class OrientedVisualizer(Visualizer):
    """Draws thin boxes in one color per class, which stay legible in crowded scenes."""

    def _draw_boxes(self, detections: Detections, **style: Any) -> VisImage:
        scale = self.output.scale
        size = int(self.output.width * scale + 0.01), int(self.output.height * scale + 0.01)
        figure = self.output.fig
        artist = (figure.images or self.output.ax.images)[-1]
        pixels = cv2.resize(np.asarray(artist.get_array()), size, interpolation=cv2.INTER_NEAREST)
        # Matplotlib resamples an image on the axes, but not one on the figure. The low z-order
        # keeps it under whatever else is drawn.
        artist.remove()
        figure.figimage(draw_boxes(pixels, detections, zoom=scale, **style), zorder=-1)
        return self.output

    def draw_ground_truth(self, corners: np.ndarray) -> VisImage:
        """Draw (N, 4, 2) boxes, dashed and white."""
        return self._draw_boxes(Detections.join([], []), gt_corners=corners)

    def draw_detections(
        self, detections: Detections, points: bool = False, scores: bool = True
    ) -> VisImage:
        """Draw boxes, with captions or a legend, and with `points` their point sets."""
        return self._draw_boxes(detections, points=points, scores=scores)

    def render(self) -> np.ndarray:
        """Return the (H, W, 3) RGB visualization."""
        return self.output.get_image()
