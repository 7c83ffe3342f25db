// Chooses the view by the address, and keeps it current.

const VIEWS = { timeline, proposals, proposal, runs, run, commits, commit, files, access };
const byId = (id) => document.getElementById(id);
let [overview, current, turn] = [null, {}, 0];

async function draw() {
  const own = ++turn;
  let [name, view] = ["timeline", null];
  try {
    const [typed, ...parts] = location.hash.slice(2).split("/").map(decodeURIComponent);
    if (Object.hasOwn(VIEWS, typed)) name = typed;
    view = await VIEWS[name](...parts);
  } catch (error) {
    view = { live: true, page: failure(error) };
  }
  if (own !== turn) return;
  current = view;
  byId("view").replaceChildren(h("div", view.page));
  for (const item of document.querySelectorAll("nav a")) item.classList.toggle("here", item.hash.startsWith(`#/${name}`));
}

function show(news) {
  overview = news;
  document.title = `${news.fs.name} · Section`;
  byId("fs").textContent = news.fs.name;
  byId("who").replaceChildren(avatar(news.agent), h("span", h("b", news.agent), ` ${news.fs.role ?? ""}`));
  Object.assign(byId("open"), { textContent: news.open < PAGE ? news.open : `${PAGE}+`, hidden: !news.open });
  Object.assign(byId("link"), { textContent: "Live", className: "up" });
}

addEventListener("hashchange", () => {
  current = {};
  draw().then(() => scrollTo(0, 0));
});

for (let drawn = null; ; ) {
  try {
    show(await (drawn === null ? ask("overview") : ask("wait", { after: drawn })));
    // A list that someone is reading further down is left where it is.
    if (drawn === null || (overview.last_seq > drawn && current.live && scrollY < 300)) await draw();
    else if (overview.last_seq > drawn) await current.refresh?.();
    drawn = overview.last_seq;
    await new Promise((go) => setTimeout(go, 100));
  } catch (error) {
    Object.assign(byId("link"), { textContent: error.code ? error.message : "The console does not answer", className: "down" });
    await new Promise((go) => setTimeout(go, 2000));
  }
}
