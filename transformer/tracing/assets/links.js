// One token's attention: lines from a row of queries to a row of keys, and the strongest in words.

const LINKS_NAMED = 3;

// `unit` is what a query is called, "token" or "step". Each row scrolls by itself, since on a small screen a query
// and the keys it looks at may be further apart than the screen is wide.
function linkView(queries, keys, unit, picker) {
  const above = tokenButtons(queries, picker);
  const below = keys.map((text) => chip(text, ""));
  const [queryRow, keyRow] = [element("div", "strip queries", ...above), element("div", "strip keys", ...below)];
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const caption = element("p", "caption");
  const root = element("div", "links", caption, queryRow, svg, keyRow);
  let shown = { query: 0, shares: [] };

  function drawLines() {
    const left = svg.getBoundingClientRect().left;
    const middle = (token) => token.getBoundingClientRect().left + token.offsetWidth / 2 - left;
    const lines = shown.shares.map((perMille, key) => {
      const line = document.createElementNS(svg.namespaceURI, "line");
      const shape = { x1: middle(above[shown.query]), y1: 0, x2: middle(below[key]), y2: "100%" };
      const look = { "stroke-width": 1 + perMille / 200, opacity: Math.sqrt(perMille / 1000) };
      for (const [name, value] of Object.entries({ ...shape, ...look })) line.setAttribute(name, value);
      return line;
    });
    svg.replaceChildren(...lines);
  }

  function strongest() {
    const keysByShare = [...shown.shares.keys()].sort((one, other) => shown.shares[other] - shown.shares[one]);
    return keysByShare.slice(0, LINKS_NAMED).filter((key) => shown.shares[key] > 0);
  }

  function describe(previewing) {
    const subject = element("b", "", `${previewing ? "Preview of" : "Pinned"} ${unit} ${shown.query + 1}: `);
    const links = strongest().flatMap((key, rank) => [
      rank ? ", then " : " looks most at ",
      piece(keys[key]),
      ` (no. ${key + 1}, ${percent(shown.shares[key])})`,
    ]);
    caption.replaceChildren(subject, piece(queries[shown.query]), ...links, ".");
  }

  // Keys past the end of `shares` are masked.
  function show(pinned, query, shares) {
    const changed = shares !== shown.shares;
    shown = { query, shares };
    root.classList.toggle("previewing", query !== pinned);
    markPinned(above, pinned);
    above.forEach((button, index) => {
      button.classList.toggle("previewed", index === query && query !== pinned);
      button.classList.toggle("later", index > pinned);
    });
    below.forEach((token, key) => (token.hidden = key >= shares.length));
    shares.forEach((perMille, key) => (shaded(below[key], perMille / 1000).lastChild.textContent = percent(perMille)));
    describe(query !== pinned);
    if (changed) reveal(keyRow, below[strongest()[0]]);
    drawLines();
  }

  queryRow.onscroll = keyRow.onscroll = drawLines;
  window.addEventListener("resize", drawLines);
  return { root, show, revealQuery: (query) => reveal(queryRow, above[query]) };
}
