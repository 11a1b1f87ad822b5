// All the encoder's shares as a table, whose labels stay in view as it scrolls.

function matrixView(pieces, picker) {
  const label = (text, index) => [element("small", "", `${index + 1} `), piece(text)];
  const buttons = pieces.map((text, index) => element("button", "", ...label(text, index)));
  const cells = pieces.map(() => pieces.map(() => element("td", "")));
  const rows = buttons.map((button, query) =>
    pickable(element("tr", "", element("th", "", button), ...cells[query]), query, picker),
  );
  const columns = pieces.map((text, index) => element("th", "", ...label(text, index)));
  const head = element("thead", "", element("tr", "", element("th", "", "from ↓ to →"), ...columns));
  const root = element("div", "matrix", element("table", "", head, element("tbody", "", ...rows)));

  function show(pinned, shares) {
    markPinned(buttons, pinned);
    cells.forEach((row, query) =>
      row.forEach((cell, key) => (shaded(cell, shares[query][key] / 1000).textContent = percent(shares[query][key]))),
    );
    reveal(root, buttons[pinned], head.offsetHeight);
  }

  return { root, show };
}
