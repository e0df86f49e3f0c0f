// The graph that the run used, with the edges that calibration kept. A large graph is shown around one class at a time.

const MAX_RING_CLASSES = 56;
const NEIGHBOURHOOD_SIZE = 36;

function showGraph(view, calibration, keptEdges) {
  const scope = findRow(payload.scopes, view);
  const {graph, class_name: names} = scope;
  const input = $("#graph input");
  input.parentElement.hidden = !graph;
  if (!graph) {
    setChildren($("#graph .error-message"), "The workspace does not contain the graph that this run used.");
    setChildren($("#graph .description"));
    return drawChart("graph", []);
  }
  const indexByName = new Map(names.map((name, i) => [name, i]));
  const arrows = (keptEdges?.from_class ?? []).map((name, i) => ({
    ends: [indexByName.get(name), indexByName.get(keptEdges.to_class[i])],
    hoverText: [
      `δ ${formatDecimal(keptEdges.delta[i])}`,
      formatWinsAndLosses(keptEdges.wins[i], keptEdges.losses[i], calibration.expected),
    ].join("<br>"),
    added: keptEdges.source[i] === "evidence",
  }));
  const added = arrows.filter((arrow) => arrow.added).map((arrow) => arrow.ends);
  const neighbours = names.map(() => []);
  for (const [a, b] of [...graph.edges, ...added]) {
    neighbours[a].push(b);
    neighbours[b].push(a);
  }
  const overPrediction = computeOverPrediction(scope);

  function drawGraph(centre) {
    const displayed = centre === undefined ? getIndices(names) : getNeighbourhood(centre, neighbours);
    setChildren(
      $("#graph .description"),
      `${graph.name}, version ${graph.version}, source ${graph.source}: `,
      `${formatPlural(2 * graph.edges.length, "edge")} among ${formatPlural(names.length, "class", "classes")}. `,
      "A line is two edges, one in each direction. ",
      centre !== undefined && [
        `Shown: ${formatPlural(displayed.length, "class", "classes")} around `,
        createBold(names[centre]),
        ". ",
      ],
      arrows.length > 0 && ["Arrows are the edges kept with ", createBold(formatCalibration(calibration)), ". "],
      added.length > 0 &&
        `Of those, the calibration images added ${formatCount(added.length)} that are not in the graph. `,
      "Orange classes are over-predicted, and blue ones under-predicted.",
    );
    const chart = plotRing(orderOnRing(displayed, neighbours), {
      names,
      overPrediction,
      centre,
      edges: graph.edges,
      arrows,
    });
    chart.on("plotly_click", ({points: [{customdata}]}) => {
      if (customdata === undefined) return;
      input.value = names[customdata];
      setTimeout(drawGraph, 0, customdata); // after plotly has finished with the click
    });
  }

  const connected = getIndices(names).filter((i) => neighbours[i].length);
  const defaultCentre =
    arrows[0]?.ends[0] ??
    connected.reduce((best, i) => (overPrediction[i] > overPrediction[best] ? i : best), connected[0] ?? 0);
  const initialCentre = names.length > MAX_RING_CLASSES ? defaultCentre : undefined;
  setChildren(
    $("#class-names"),
    names.map((value) => createElement("option", {value})),
  );
  input.oninput = () => {
    const searchError = normalizeName(input.value) && getSearchError(view, input.value);
    setChildren($("#graph .error-message"), searchError);
    $("#graph .description").hidden = Boolean(searchError);
    if (searchError) drawChart("graph", []);
    else drawGraph(normalizeName(input.value) ? searchClasses(names, input.value)[0] : initialCentre);
  };
  input.oninput();
}

/** Return `centre` and the classes within two edges of it, nearest first. */
function getNeighbourhood(centre, neighbours) {
  const adjacent = [centre, ...neighbours[centre]];
  const maxCount = Math.min(MAX_RING_CLASSES, Math.max(NEIGHBOURHOOD_SIZE, adjacent.length));
  return [...new Set([...adjacent, ...adjacent.flatMap((i) => neighbours[i])])].slice(0, maxCount);
}
