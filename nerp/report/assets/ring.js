// A circular graph layout in which no two labels overlap.

const MAX_HORIZONTAL_LABELS = 12;
const LABEL_WIDTH = 24; // in characters
const LINE_HEIGHT = 14;
const CHORD_STEPS = Array.from({length: 17}, (_, step) => step / 16);
const OVER_PREDICTION_SCALE = createDivergingScale(CORRECTOR_COLOURS.nerp, "#e8690b");

const toDegrees = (angle) => (angle * 180) / Math.PI;

/** Order the `displayed` classes greedily by their edges to the previous five, so that neighbours are adjacent. */
function orderOnRing(displayed, neighbours) {
  const order = displayed.slice(0, 1);
  const remaining = displayed.slice(1);
  const getAffinity = (i) =>
    order.slice(-5).reduce((sum, j, recency) => sum + (neighbours[j].includes(i) ? recency + 1 : 0), 0);
  while (remaining.length) order.push(remaining.sort((a, b) => getAffinity(b) - getAffinity(a)).shift());
  return order;
}

function plotRing(order, {names, overPrediction, centre, edges, arrows}) {
  // A label's arc is proportional to its line count, and the radius grows to fit all arcs.
  const arcs = order.map((i) => LINE_HEIGHT * wrapText(names[i], LABEL_WIDTH).length);
  const getArcOffset = (index) => arcs.slice(0, index).reduce((sum, arc) => sum + arc, 0);
  const circumference = getArcOffset(order.length);
  const isRotated = order.length > MAX_HORIZONTAL_LABELS;
  const radius = Math.max(140, circumference / (isRotated ? 2 * Math.PI : 2.5));
  const angles = new Map(
    order.map((i, index) => [i, Math.PI / 2 - (2 * Math.PI * (getArcOffset(index) + arcs[index] / 2)) / circumference]),
  );
  const getAngles = (ends) => ends.map((i) => angles.get(i));
  const isDisplayed = (ends) => ends.every((i) => angles.has(i));
  const createEdgeTrace = (pairs, color, width) => {
    const chords = pairs.map((pair) => computeChord(getAngles(pair), CHORD_STEPS));
    const [x, y] = ["x", "y"].map((key) => chords.flatMap((points) => [...points[key], null]));
    return {mode: "lines", x, y, line: {color, width}, hoverinfo: "skip"};
  };
  const displayedEdges = edges.filter(isDisplayed);
  const centreEdges = displayedEdges.filter((pair) => pair.includes(centre));
  const displayedArrows = arrows.filter(({ends}) => isDisplayed(ends));
  const arrowEnds = displayedArrows.map(({ends}) => ends);

  const arrowSegments = arrowEnds.map((pair) => computeChord(getAngles(pair), [0.65, 0.66]));
  const angle = arrowSegments.map(({x, y}) => toDegrees(Math.atan2(x[1] - x[0], y[1] - y[0])));
  const arrowheads = {
    mode: "markers",
    x: arrowSegments.map(({x}) => x[0]),
    y: arrowSegments.map(({y}) => y[0]),
    marker: {symbol: "arrow", size: 9, color: POSITIVE_COLOUR, angle},
    hovertext: displayedArrows.map(
      ({ends, hoverText}) => `${ends.map((i) => escapeLabel(names[i])).join(" → ")}<br>${hoverText}`,
    ),
  };

  const color = order.map((i) => overPrediction[i] ?? 0);
  const limit = Math.min(100, getMax([1, ...color.map(Math.abs)]));
  const outline = {color: CORRECTOR_COLOURS.none, width: 0.7};
  const classes = {
    mode: "markers",
    x: getAngles(order).map(Math.cos),
    y: getAngles(order).map(Math.sin),
    customdata: order,
    hovertext: order.map((i) => `<b>${escapeLabel(names[i])}</b><br>predicted ${formatSigned(overPrediction[i], 0)}%`),
    marker: {
      size: isRotated ? 10 : 14,
      color,
      cmin: -limit,
      cmax: limit,
      colorscale: OVER_PREDICTION_SCALE,
      line: outline,
    },
  };

  const halfWidth = radius + 20 + getMax(order.map((i) => measureLabelWidth(names[i], getLabelFont(isRotated, true))));
  const halfHeight = isRotated ? halfWidth : radius + 30 + getMax(arcs);
  const createHiddenAxis = (halfSize) => ({
    visible: false,
    fixedrange: true,
    range: [-halfSize / radius, halfSize / radius],
  });
  const chords = [
    createEdgeTrace(displayedEdges, "#c5ccd6", 1),
    createEdgeTrace(centreEdges, CORRECTOR_COLOURS.none, 1.3),
    createEdgeTrace(arrowEnds, POSITIVE_COLOUR, 1.6),
  ];
  return drawChart("graph", [...chords, arrowheads, classes], {
    width: Math.ceil(2 * halfWidth),
    height: Math.ceil(2 * halfHeight),
    margin: {l: 0, r: 0, t: 0, b: 0},
    xaxis: createHiddenAxis(halfWidth),
    yaxis: createHiddenAxis(halfHeight),
    annotations: order.map((i) => createRingLabel(names[i], angles.get(i), isRotated, i === centre)),
  });
}

/** Return the points at `steps` of a Bézier curve between two angles. Longer chords bend further toward the centre. */
function computeChord([from, to], steps) {
  const bend = 0.8 * Math.cos((from - to) / 2) ** 2;
  const interpolate = (start, end) =>
    steps.map((t) => (1 - t) ** 2 * start + t * (1 - t) * bend * (start + end) + t ** 2 * end);
  return {x: interpolate(Math.cos(from), Math.cos(to)), y: interpolate(Math.sin(from), Math.sin(to))};
}

const measuringContext = createElement("canvas").getContext("2d");
const getLabelFont = (isRotated, isCentre) => ({size: isRotated ? 10.5 : 12, weight: isCentre ? 700 : 400});

function measureLabelWidth(name, {size, weight}) {
  measuringContext.font = `${weight} ${size}px ${FONT_FAMILY}`;
  return getMax(wrapText(name, LABEL_WIDTH).map((line) => measuringContext.measureText(line).width));
}

/** Return the annotation for `name` at `angle`: horizontal, or radial if `isRotated`. */
function createRingLabel(name, angle, isRotated, isCentre) {
  const [x, y] = [Math.cos(angle), Math.sin(angle)];
  const font = getLabelFont(isRotated, isCentre);
  const offset = 11 + measureLabelWidth(name, font) / 2;
  return {
    text: escapeLabel(name, LABEL_WIDTH),
    x,
    y,
    font,
    showarrow: false,
    xanchor: "center",
    yanchor: "middle",
    xshift: offset * (isRotated ? x : Math.sign(Math.round(4 * x))),
    yshift: y * (isRotated ? offset : 11 + (LINE_HEIGHT * wrapText(name, LABEL_WIDTH).length) / 2),
    textangle: isRotated ? (x < 0 ? 180 : 0) - toDegrees(angle) : 0,
  };
}
