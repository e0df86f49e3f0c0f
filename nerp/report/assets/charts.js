// Plotly styles and helpers. User-supplied text enters a chart only through `escapeLabel`.

const POSITIVE_COLOUR = "#0b7a66";
const NEGATIVE_COLOUR = "#c2410c";
const GREY = "#a9b2bf";
const TEXT_COLOUR = "#1c2430";
const GRID_COLOUR = "#e9ecf1";
const CORRECTOR_COLOURS = {none: "#6b7685", nerp: "#2f5fd0", blend: "#d18b12", pool: "#9145b6"};
const getCorrectorColour = (corrector) => CORRECTOR_COLOURS[corrector] ?? "#168f9c";
const FONT_FAMILY = getComputedStyle(document.body).fontFamily;

/** Split `text` into lines of at most `width` characters, at spaces where possible. */
const wrapText = (text, width) => text.match(new RegExp(`\\S.{0,${width - 1}}(?!\\S)|\\S{${width}}`, "gu")) ?? [];

/** Wrap and escape `text`, since Plotly interprets tags, entities and %{templates} in labels. */
const escapeLabel = (text, width = 80) =>
  wrapText(text, width)
    .map((line) => line.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`))
    .join("<br>");

const createDivergingScale = (low, high) => [low, "#f6f7f9", high].map((colour, i) => [i / 2, colour]);

const createAxis = (title, overrides = {}) => ({
  title: {text: title, standoff: 8, font: {size: 12}},
  gridcolor: GRID_COLOUR,
  zerolinecolor: GREY,
  automargin: true,
  ...overrides,
});

/** Draw the chart of `section`, or hide it if `traces` is empty. */
function drawChart(section, traces, layout) {
  const chart = $(`#${section} .chart`);
  Plotly.purge(chart);
  chart.hidden = !traces.length;
  if (chart.hidden) return chart;
  chart.style.height = `${layout.height}px`;
  chart.style.width = layout.width ? `${layout.width}px` : "";
  const font = {family: FONT_FAMILY, size: 12, color: TEXT_COLOUR};
  Plotly.newPlot(
    chart,
    traces.map((trace) => ({hoverinfo: "text", ...trace})),
    {
      font,
      margin: {l: 10, r: 10, t: 26, b: 10},
      showlegend: false,
      hovermode: "closest",
      hoverlabel: {bgcolor: "white", bordercolor: GREY, font, align: "left"},
      ...layout,
    },
    {
      responsive: !layout.width,
      displaylogo: false,
      typesetMath: false,
      modeBarButtons: [["toImage", "resetScale2d"]], // the default bar has a button that uploads the chart
      toImageButtonOptions: {format: "svg", filename: `nerp-${section}`},
    },
  );
  return chart;
}
