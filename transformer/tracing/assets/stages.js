// The pinned token's numbers, as stages.py lays them out.

function rowElement({ symbol, formula, meaning, values, size }, token) {
  const numbers = (values.length === 1 ? values[0] : values[token]).split(" ");
  const largest = Math.max(...numbers.map(Math.abs)) || 1;
  const cells = numbers.map((text) => shaded(element("span", "", text), size > 1 ? (0.6 * text) / largest : 0));
  const equation = element("span", "formula", formula ? `${symbol} = ${formula}` : symbol);
  const label = element("div", "", equation, " ", element("small", "", `(${meaning})`));
  const rest = element("small", "", size > 1 ? `… of ${size}` : "");
  return element("div", "row", label, element("div", "numbers", ...cells), rest);
}

// Lays out `stages` in `host`, with what `pictures` holds for each kind of attention. Returns a function that fills
// in one token's numbers, from these stages or from another layer's.
function stagesView(host, stages, pictures = {}) {
  const parts = stages.map(({ title, explanation, attention }) => {
    const [owner, rows] = [element("span", "owner"), element("div", "rows")];
    const [heading, words] = [element("h3", "", title, " "), element("p", "", explanation)];
    // A picture may be previewing another token, so the pinned one's name goes below it.
    const picture = attention ? [pictures[attention], owner] : [];
    if (!attention) heading.append(owner);
    host.append(element("div", "stage", heading, words, ...picture, rows));
    return { owner, rows };
  });
  return (current, token, ownerName) =>
    parts.forEach(({ owner, rows }, index) => {
      owner.textContent = ownerName;
      rows.replaceChildren(...current[index].rows.map((row) => rowElement(row, token)));
    });
}
