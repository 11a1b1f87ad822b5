// One step's likeliest pieces, from their logits to the one that is written.

function showChoice({ pieces, columns, shares, others, logTotal, chosen, ends, unknown }, step) {
  function tableRow(name, numbers, perMille) {
    const share = element("td", "share", percent(perMille));
    share.style.backgroundSize = `${perMille / 10}% 100%`;
    return element("tr", "", element("th", "", name), ...numbers.map((text) => element("td", "", text)), share);
  }

  const headings = ["piece", ...Object.keys(columns), "p = exp(logit − L)"].map((text) => element("th", "", text));
  const numbers = Object.values(columns);
  const rows = pieces.map((text, rank) => tableRow(piece(text), numbers.map((column) => column[rank]), shares[rank]));
  rows[chosen].className = "chosen";
  rows.push(tableRow("all others", numbers.map(() => ""), others));
  const head = element("thead", "", element("tr", "", ...headings));
  byId("likeliest").replaceChildren(head, element("tbody", "", ...rows));
  byId("log-total").textContent = logTotal;

  const remarks = [
    chosen > 0 ? " The rules of decoding forbid the likelier pieces here." : "",
    unknown ? " It stands for no known text, and is dropped from the answer." : "",
    ends ? " That is end-of-sentence, so decoding stops." : "",
  ];
  const share = ` (${percent(shares[chosen])}).`;
  byId("choice").replaceChildren(`Step ${step + 1} writes `, piece(pieces[chosen]), share, ...remarks);
}
