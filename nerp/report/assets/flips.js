// Example images of flips that fixed an incorrect prediction or broke a correct one.

function showFlips(view) {
  const gain = findRow(payload.gains, view);
  const description = $("#flips .description");
  if (!gain?.flips) {
    setChildren(description, createBold(formatMethod(view)), " changed no label among these classes.");
    return setChildren($("#flips .columns"));
  }
  const {seeds} = findRow(payload.results, view);
  const [flips, fixed, broken] = [gain.flips, gain.fixed, gain.broken].map((mean) => Math.round(mean * seeds));
  setChildren(
    description,
    createBold(formatMethod(view)),
    ` changed ${formatPlural(flips, "label")}${seeds > 1 ? `, summed over ${seeds} seeds` : ""}, `,
    `${formatCount(flips - fixed - broken)} of them from one incorrect label to another. `,
    "The examples are a random sample",
    seeds > 1 ? ", and an image that several seeds flipped is shown once." : ".",
  );
  const examples = filterRows(payload.examples, view);
  const createGallery = (isFixed, title) => {
    const displayed = examples.filter((example) => example.fixed === isFixed);
    const countLabel = createElement("small", {}, ` (${formatPlural(displayed.length, "image")} shown)`);
    return createElement(
      "div",
      {},
      createElement("h3", {className: isFixed ? "positive" : "negative"}, title, displayed.length > 0 && countLabel),
      createElement("div", {className: "gallery"}, displayed.map(createThumbnail)),
    );
  };
  setChildren(
    $("#flips .columns"),
    createGallery(true, `Fixed: ${formatCount(fixed)}`),
    createGallery(false, `Broken: ${formatCount(broken)}`),
  );
}

function createThumbnail({thumbnail_index, path, seed, original_label, label, fixed, margin, prior_gap}) {
  const src = payload.thumbnails[thumbnail_index];
  const measurements = [
    ["margin", margin],
    ["prior gap", prior_gap],
  ].filter(([, value]) => value !== null);
  const title = [
    `${path}, seed ${seed}`,
    `${original_label} → ${label}`,
    ...measurements.map(([name, value]) => `${name} ${formatDecimal(value)}`),
  ];
  return createElement(
    "figure",
    {title: title.join("\n")},
    src
      ? createElement("img", {src, alt: fixed ? label : original_label})
      : createElement("div", {className: "unreadable"}, "cannot be read"),
    createElement(
      "figcaption",
      {},
      createElement("small", {}, original_label),
      createElement("span", {className: fixed ? "positive" : "negative"}, `→ ${label}`),
    ),
  );
}
