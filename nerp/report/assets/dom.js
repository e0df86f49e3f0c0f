// DOM construction. User-supplied text enters the page only as text nodes, through `setChildren`.

const $ = (selector) => document.querySelector(selector);

/** Create a `tag` element. Strings among `children` become text nodes, never markup. */
function createElement(tag, properties = {}, ...children) {
  return setChildren(Object.assign(document.createElement(tag), properties), ...children);
}

function setChildren(element, ...children) {
  element.replaceChildren(
    ...children.flat().filter((child) => child !== null && child !== undefined && child !== false),
  );
  return element;
}

const createBold = (text) => createElement("b", {}, text);
const createCell = (...children) => createElement("td", {}, ...children);
const createNumberCell = (...children) => createElement("td", {className: "number"}, ...children);

/** Create a table whose first `textColumnCount` columns are left-aligned; the remainder are numeric. */
function createTable(headers, textColumnCount, rows) {
  const cells = headers.map((header, i) =>
    createElement("th", {className: i < textColumnCount ? "" : "number"}, header),
  );
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, cells)),
    createElement("tbody", {}, rows),
  );
}

function createSelectableRow(isSelected, onSelect, ...cells) {
  const row = createElement(
    "tr",
    {className: isSelected ? "selectable selected" : "selectable", tabIndex: 0, ariaCurrent: isSelected},
    ...cells,
  );
  row.onclick = () => {
    const container = row.closest(".scroll");
    const rowIndex = row.rowIndex;
    onSelect(); // replaces the table, so the focus must be restored
    container.querySelector("table").rows[rowIndex].focus({preventScroll: true});
  };
  row.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    row.click();
  };
  return row;
}

function populateSelect(select, items, selected, formatOption, onSelect) {
  setChildren(
    select,
    items.map((item) => createElement("option", {selected: item === selected}, formatOption(item))),
  );
  select.onchange = () => onSelect(items[select.selectedIndex]);
}
