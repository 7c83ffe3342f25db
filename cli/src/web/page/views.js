// One function for each page. A view that is `live` is drawn again at each event; another may bring its own `refresh`.

const PAGE = 50;

function story({ kind, subject_id: subject, data }) {
  const about = () => link(title(data.summary), subject.startsWith("prp_") ? "proposal" : "commit", subject);
  const paths = () => {
    const named = (data.paths ?? []).slice(0, 4);
    return [named.map((it) => h("code.chip", it.path)), data.path_count > named.length && `and ${data.path_count - named.length} more`];
  };
  const stories = {
    "commit.accepted": () => [[data.proposal_id ? "landed " : "committed ", about()], paths()],
    "commit.materialization_failed": () => [["could not write out ", idLink(subject)], data.error],
    "proposal.created": () => [["proposed ", about()], paths(), pill("wait", "proposed")],
    "proposal.approved": () => [["approved ", about()], data.comment, pill("good", "approved")],
    "proposal.rejected": () => [["rejected ", about()], data.comment, pill("bad", "rejected")],
    "proposal.withdrawn": () => [[data.change === "replaced" ? "replaced " : "withdrew ", about()]],
    "proposal.checked": () => [[`ran ${data.name} on `, about()], null, data.passed ? pill("good", "passed") : pill("bad", "failed")],
    "proposal.merged": () => [["merged ", about()], ["as ", idLink(data.commit_id)], pill("done", "merged")],
    "grant.created": () => [`granted ${data.grantee} ${data.capabilities.join(", ")}`, data.scope?.map((it) => h("code.chip", it))],
    "grant.revoked": () => [`revoked a grant of ${data.grantee}`],
    "delegation.created": () => [`delegated to ${data.grantee}`],
    "seat.changed": () => [`noted that ${data.grantee} ${data.change} ${data.team ?? ""}`],
    "team.created": () => [`created the team ${data.name}`],
    "room.changed": () => [`changed the room ${data.name}`],
    "rules.changed": () => [["changed the ", link("review rules", "access")]],
    "tag.moved": () => [[`moved the tag ${data.tag} to `, idLink(subject)]],
    "drift.discarded": () => ["discarded outside edits"],
    "fs.created": () => [`created ${data.name}`],
  };
  return stories[kind]?.() ?? [kind];
}

async function timeline() {
  const events = await paged("ul.card", "Nothing has happened yet.", async (from) => {
    const { events, next } = await ask("events", { before: from ?? overview.last_seq + 1 });
    const line = (event) => {
      const [main, detail, label] = story(event);
      const { actor_name: actor, principal_name: principal, proposal_id: merged } = event.data;
      const agent = (!merged && principal) || actor;
      return row(agent, [byline(agent, actor), " ", main], detail, label, when(event.created_at_ms));
    };
    return [events.map(line), next > 1 && next];
  });
  return { live: true, page: [h("h1", "Timeline"), events] };
}

function stateOf({ state, waiting_for }) {
  if (state === "open") return waiting_for.length ? pill("wait", "in review") : pill("good", "review complete");
  return pill({ merged: "done", rejected: "bad" }[state] ?? "plain", state);
}

async function proposals(all) {
  const list = await paged("ul.card", all ? "Nothing has been proposed yet." : "No proposal is open.", async (before) => {
    const found = await ask("proposals", { all: Boolean(all), before });
    const line = (it) => {
      const detail = [byline(it.agent_name, it.actor_name), it.path_count && ` · ${count(it.path_count, "path")}`, it.waiting_for.map((need) => ` · ${need}`)];
      return row(it.agent_name, link(title(it.summary), "proposal", it.proposal_id), detail, stateOf(it), when(it.created_at_ms));
    };
    return [found.map(line), found.length === PAGE && found.at(-1).seq];
  });
  const tab = (text, isHere, ...parts) => h(isHere ? "a.here" : "a", text, { href: href("proposals", ...parts) });
  return { live: true, page: [h("div.top", h("h1", "Proposals"), h("div.tabs", tab("Open", !all), tab("All", all, "all"))), list] };
}

async function proposal(id) {
  const [head, verdicts, buttons, errors] = [h("div"), h("div"), h("div.buttons"), h("div")];
  const comment = h("textarea", { placeholder: "Add a comment to your review", rows: 2, ariaLabel: "Comment" });
  const form = h("div.card.form", comment, buttons, errors);
  async function refresh() {
    const it = await ask("proposal", { id });
    const step = (selector, label, what, fields, disabled) =>
      action(selector, label, errors, async () => {
        await ask(what, { id: it.proposal_id, ...fields() });
        comment.value = "";
        await refresh();
      }, disabled);
    const withComment = () => ({ comment: comment.value });
    const lapsed = (verdict) => verdict.lapsed && pill("plain", "no longer counts");
    const review = (line) =>
      row(line.agent_name, [h("b", line.agent_name), line.approved ? " approved" : " rejected"], h("span.prose", line.comment), lapsed(line), when(line.at_ms));
    const check = (line) => {
      const output = line.output && h("details", { open: !line.passed }, h("summary", "Output"), h("pre", line.output));
      const main = [h("b", line.agent_name), " ran ", h("code", line.name), line.onto_commit_id && [" on ", idLink(line.onto_commit_id)]];
      return row(line.agent_name, main, output, lapsed(line), line.passed ? pill("good", "passed") : pill("bad", "failed"), when(line.at_ms));
    };
    const fate = it.commit_id ?? it.replaced_by;
    head.replaceChildren(h("div",
      h("div.top", h("h1", title(it.summary)), stateOf(it)),
      note(byline(it.agent_name, it.actor_name), " proposed ", h("code", short(it.proposal_id)), it.base_commit_id && [" on ", idLink(it.base_commit_id)],
        " · ", when(it.created_at_ms), fate && [` · ${it.state} ${it.commit_id ? "as" : "by"} `, idLink(fate)]),
      rest(it.summary) && h("p.prose", rest(it.summary))));
    const lines = [...it.reviews.map(review), ...it.checks.map(check)];
    verdicts.replaceChildren(...(lines.length ? [h("ul.card", lines)] : []));
    form.hidden = it.state !== "open";
    comment.hidden = !it.allows.includes("reject");
    buttons.replaceChildren(...h("div",
      h("span.note.grow", it.waiting_for.length ? `Not ready: ${it.waiting_for.join("; ")}.` : "It has all that the rules ask for."),
      it.agent_name === overview.agent && !it.allows.includes("approve") && step("button", "Withdraw", "withdraw", () => ({})),
      it.allows.includes("reject") && step("button.danger", "Reject", "reject", withComment),
      it.allows.includes("approve") && step("button", "Approve", "approve", withComment),
      it.allows.includes("merge") && step("button.primary", "Merge", "merge", () => ({}), it.waiting_for.length > 0)).childNodes);
    return it;
  }
  const it = await refresh();
  const diff = it.freed ? note("Its files have been freed.") : await changes({ between: [it.base_commit_id, it.snapshot] });
  return { refresh, page: [head, verdicts, form, diff] };
}

async function runs() {
  const list = await paged("ul.card", "You have no run that is going or kept.", async () => {
    const line = (it) =>
      row(it.name, link(it.name, "run", it.name), it.scope.map((glob) => h("code.chip", glob)), pill(it.state === "going" ? "wait" : "plain", it.state), when(it.started_at_ms));
    return [(await ask("runs")).reverse().map(line)];
  });
  return { live: true, page: [h("h1", "Runs"), list] };
}

async function run(name) {
  const [message, errors] = [h("textarea", { placeholder: "What changed, and why", rows: 2, ariaLabel: "Message" }), h("div")];
  const share = (how) => async () => {
    const { commit, proposal } = await ask("share_run", { run: name, how, message: message.value });
    commit ? go("commit", commit.commit_id) : go("proposal", proposal.proposal_id);
  };
  const discard = async () => confirm(`Delete ${name} and its work?`) && ask("discard_run", { run: name }).then(() => go("runs"));
  const buttons = h("div.buttons", h("span.grow"), action("button.danger", "Discard", errors, discard),
    action("button", "Propose", errors, share("propose")), action("button.primary", "Commit", errors, share("commit")));
  return { page: [h("h1", `Run ${name}`), await changes({ run: name }), h("div.card.form", message, buttons, errors)] };
}

const authorOf = (it) => byline(it.agent_name, it.review?.proposed_by ?? it.actor_name);

async function commits() {
  const list = await paged("ul.card", "There is no commit yet.", async (from) => {
    const found = await ask("commits", { from });
    const line = (it) =>
      row(it.agent_name, link(title(it.summary), "commit", it.commit_id), [authorOf(it), " · ", h("code", short(it.commit_id))],
        it.tags.map((tag) => pill("plain", tag)), it.review && pill("done", "merged"), when(it.created_at_ms));
    return [found.map(line), found.at(-1)?.parent_commit_id];
  });
  return { live: true, page: [h("h1", "Commits"), list] };
}

async function commit(name) {
  const it = await ask("commit", { name });
  const { review } = it;
  return {
    page: [
      h("div.top", h("h1", title(it.summary)), h("a.button", "Browse files", { href: href("files", it.commit_id) })),
      note(authorOf(it), " · ", h("code", short(it.commit_id)), " · ", when(it.created_at_ms), it.parent_commit_id && [" · after ", idLink(it.parent_commit_id)]),
      review && note("From ", idLink(review.proposal_id), `, merged by ${it.actor_name}`, review.approvers.length > 0 && `, approved by ${review.approvers.join(", ")}`,
        review.checks.length > 0 && `, passed ${review.checks.join(", ")}`),
      rest(it.summary) && h("p.prose", rest(it.summary)),
      await changes({ between: [it.parent_commit_id, it.commit_id] }),
    ],
  };
}

async function files(at = "HEAD", ...names) {
  if (!overview.fs.head_commit_id) return { live: true, page: [h("h1", "Files"), h("p.empty", "There is no commit yet.")] };
  const path = names.join("/");
  const found = await ask("browse", { commit: at, path, skip: 0 });
  const picker = h("input", { value: at, ariaLabel: "Commit or tag", onchange: () => go("files", picker.value.trim() || "HEAD", ...names) });
  const crumbs = [overview.fs.name, ...names].map((name, depth) => [depth > 0 && " / ", link(name, "files", at, ...names.slice(0, depth))]);
  const listing = async (skip) => {
    const { children, total } = skip ? await ask("browse", { commit: found.commit, path, skip }) : found;
    const line = ({ name, kind, size: bytes }) =>
      h("li.row.tight", h("span.grow", link(kind === "dir" ? h("b", `${name}/`) : name, "files", at, ...names, name)), h("span.note", { file: size(bytes), symlink: "symlink" }[kind]));
    return [children.map(line), (skip ?? 0) + children.length < total && (skip ?? 0) + children.length];
  };
  const bodies = {
    dir: () => paged("ul.card", "This directory is empty.", listing),
    symlink: () => note("A symlink to ", h("code", found.target)),
    file: () => found.text === null ? h("p.empty", `A binary file of ${size(found.size)}.`) : [
      h("div.card.patch", h("table.code", found.text.replace(/\n$/, "").split("\n").map((line, index) => h("tr", h("td.number", index + 1), h("td", line))))),
      found.cut && note(`This is the start of ${size(found.size)}.`),
    ],
  };
  return { page: [h("div.top", h("h1", crumbs), h("label.note", "at ", picker)), note("As of ", idLink(found.commit)), await bodies[found.kind]()] };
}

async function access() {
  const { grants, rules } = await ask("access");
  const chips = (items, withheld) => (items.length || withheld ? [items.map((it) => h("code.chip", it)), withheld && "some not shown"] : "none");
  const grant = (it) => h("tr", h("td", h("b", it.grantee)), h("td", it.role ?? "delegate"),
    h("td", it.delegation ? `${it.delegation.operations.join(", ")} in ${it.delegation.teams.join(", ")}` : it.role === "owner" ? "everything" : it.capabilities.join(", ")),
    h("td", it.scope && chips(it.scope, it.scope_withheld), it.cut_down && "within its grantor's"), h("td", it.expires_at_ms && when(it.expires_at_ms)), h("td", it.grantor));
  const heads = ["Who", "Role", "May", "Where", "Until", "From"].map((name) => h("th", name));
  const rule = (name, value) => h("li.row.tight", h("span.note.label", name), h("span.grow", value));

  const [agent, path, answer] = [h("input", { value: overview.agent, ariaLabel: "Agent" }), h("input.grow", { placeholder: "anywhere", ariaLabel: "Path" }), h("div")];
  const capability = h("select", { ariaLabel: "Capability" }, ["read", "commit", "write", "review", "merge", "gate", "deploy", "manage"].map((it) => h("option", it)));
  const explain = action("button", "Ask", answer, async () => {
    const it = await ask("explain", { agent: agent.value.trim(), capability: capability.value, path: path.value.replace(/^\/+|\/+$/g, "") || null });
    answer.replaceChildren(h("p", it.allowed ? pill("good", "allowed") : pill("bad", "refused"), ` ${it.reason}`));
  });
  return {
    page: [
      h("h1", "Access"),
      h("div.card.patch", h("table.plain", h("tr", heads), grants.map(grant))),
      h("h2", "Review rules"),
      h("ul.card", rule("Protected paths", chips(rules.protect, rules.protect_withheld)), rule("Approvals", String(rules.approvals)), rule("Required checks", chips(rules.required_checks))),
      h("h2", "May an agent do this?"),
      h("div.card.form", h("div.buttons", agent, capability, path, explain), answer),
    ],
  };
}
