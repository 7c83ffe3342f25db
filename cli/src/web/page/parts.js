// The pieces that views are made of. Strings only ever become text nodes.

const token = new URLSearchParams(location.search).get("token");

async function ask(what, fields = {}) {
  const response = await fetch("/api", {
    method: "POST",
    headers: { Authorization: `Bearer ${token}` },
    body: JSON.stringify({ ask: what, ...fields }),
  });
  const { result, error } = await response.json();
  if (error) throw error;
  return result;
}

// Characters that could hide text or reorder it are spelled out.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069]/g;
const spell = (c) => (c === "\r" ? "␍" : `⟨U+${c.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`);

// `h("p.note", …)` makes an element. An object among the children sets its properties.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child?.constructor === Object) Object.assign(element, child);
    else if (child || child === 0) element.append(String(child).replace(UNSEEN, spell));
  }
  return element;
}

const href = (...parts) => "#/" + parts.map(encodeURIComponent).join("/");
const go = (...parts) => (location.hash = href(...parts));
const link = (text, ...parts) => h("a", { href: href(...parts) }, text);
const short = (id) => id.slice(0, 14);
const idLink = (id) => link(h("code", short(id)), id.startsWith("prp_") ? "proposal" : "commit", id);
const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;
const pill = (tone, text) => h(`span.pill.${tone}`, text);
const note = (...text) => h("p.note", text);
const title = (summary) => summary?.trim().split("\n")[0] ?? "Touches paths outside your scope";
const rest = (summary) => summary?.trim().split("\n").slice(1).join("\n").trim();
const byline = (agent, actor) => [h("b", agent), agent !== actor && ` (by ${actor})`];

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return `${(bytes / 1000 ** power).toFixed(power && 1)} ${["B", "kB", "MB", "GB"][power]}`;
}

function when(ms) {
  const at = new Date(ms);
  const isToday = at.toDateString() === new Date().toDateString();
  return h("time", { title: at.toString() }, at.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" }));
}

function avatar(name) {
  const element = h("span.avatar", name[0].toUpperCase());
  element.style.setProperty("--hue", [...name].reduce((hue, c) => (hue * 31 + c.charCodeAt(0)) % 360, 7));
  return element;
}

const row = (agent, main, detail, ...aside) =>
  h("li.row", avatar(agent), h("div.grow", h("div", main), h("div.detail", detail)), aside);

const failure = (error) =>
  h("div.failure", { role: "alert" }, h("b", error.message), error.details && h("div", error.details.next_step));

// A button that is busy while `work` runs, and shows what went wrong in `errors`.
function action(selector, label, errors, work, disabled = false) {
  const button = h(selector, label, { disabled });
  button.onclick = async () => {
    button.disabled = true;
    errors.replaceChildren();
    await work().catch((error) => errors.replaceChildren(failure(error)));
    button.disabled = false;
  };
  return button;
}

// A list that grows by a page at a time. `load` gives some items, and where the next page starts if there is one.
async function paged(selector, empty, load) {
  const [list, foot] = [h(selector), h("div.more")];
  async function extend(from) {
    const [items, next] = await load(from);
    list.append(...items);
    const errors = h("div");
    foot.replaceChildren(...(next ? [action("button", "Show more", errors, () => extend(next)), errors] : []));
    if (!next && !list.children.length) list.replaceWith(h("p.empty", empty));
  }
  const whole = h("div", list, foot);
  await extend(null);
  return whole;
}

const LINE_STYLES = { "+": "add", "-": "del", "@": "hunk", "\\": "hunk", " ": "same" };

function patch({ modes: [before, after], binary, purged, lines, cut }) {
  const line = ([mark, numbers, text]) =>
    h(`tr.${LINE_STYLES[mark]}`, numbers.map((number) => h("td.number", number)), h("td.mark", "+-".includes(mark) && mark), h("td", text));
  return [
    before && after && before !== after && note(`Mode ${before} → ${after}`),
    !before && after !== "100644" && note(after === "120000" ? "A symlink, to:" : "Executable"),
    binary ? note(purged ? "Its content was purged." : "Binary, or too large to compare.") : h("table.code", lines.map(line)),
    cut && h("p.failure", "This diff is too long to show whole. Read the rest on the command line."),
  ];
}

// Each file's diff is fetched when it is open and comes into view.
async function changes(of) {
  const heading = h("h2");
  const arrivals = new IntersectionObserver((entries) => entries.forEach((it) => it.isIntersecting && it.target.load()), { rootMargin: "300px" });
  const file = ({ path, op, kind }, isOpen) => {
    const body = h("div.pending");
    body.load = async () => {
      arrivals.unobserve(body);
      const shown = await ask("patch", { of, path }).then((patches) => patches.map(patch), failure);
      body.replaceWith(h("div.patch", kind === "dir" ? note("An empty directory.") : shown));
    };
    arrivals.observe(body);
    const tone = { create: "good", update: "plain", delete: "bad" }[op];
    return h("details.file", { open: isOpen }, h("summary", h("code.grow", path), pill(tone, op)), body);
  };
  const files = await paged("div.files", "No changes that you can see.", async (from) => {
    const skip = from ?? 0;
    const { paths, total } = await ask("changes", { of, skip });
    heading.textContent = `${count(total, "path")} changed`;
    return [paths.map((it) => file(it, total <= 50)), skip + paths.length < total && skip + paths.length];
  });
  return h("section", heading, files);
}
