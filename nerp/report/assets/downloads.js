// The page's JSON payload, and the buttons that download its tables.

const payload = JSON.parse(document.getElementById("payload").textContent);

function downloadTable({table: name, format}) {
  // Without the byte-order mark, Excel reads a CSV in the system code page.
  const href = URL.createObjectURL(new Blob([format === "csv" ? "\ufeff" : "", payload.downloads[name][format]]));
  Object.assign(document.createElement("a"), {
    href,
    download: `${payload.run}-${name}${payload.suffixes[format]}`,
  }).click();
}

for (const button of document.querySelectorAll(".downloads button"))
  button.onclick = () => downloadTable(button.dataset);
