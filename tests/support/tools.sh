#!/usr/bin/env bash
# Everyday work in a fresh mount. The caller checks the "result:" lines.
set -euo pipefail
mkdir "$HOME"
top=$PWD
section fs create p
section fs attach p A
trap 'cd "$top"; section fs detach A' EXIT

git init -q upstream
seq 1000 | (cd upstream && split -l 10 && chmod +x xaa && git add . && git commit -qm one)
cd A
git clone -q ../upstream repo
(cd repo && echo more >> xab && git commit -qam two && git gc -q && git fsck --strict && git checkout -q HEAD~1)
test -z "$(git -C repo status --porcelain)"
echo "result: filemode $(git -C repo config core.filemode)"

install -m 444 repo/xaa ro
cp ro ro2
cmp ro ro2

mkdir -p js/answer js/app
echo '{"name": "answer", "version": "1.0.0", "bin": "cli.js"}' > js/answer/package.json
printf '#!/usr/bin/env node\nconsole.log(42)\n' > js/answer/cli.js
(cd js/app && npm init -y && npm pack ../answer && npm install --offline --no-audit ./answer-1.0.0.tgz && npm ci --offline --no-audit)
echo "result: npm $(js/app/node_modules/.bin/answer)"

cargo new -q --vcs none hello
echo "result: cargo $(cd hello && cargo run -q --offline)"

python3 -m venv venv
echo "result: venv $(venv/bin/python -c 'import pip, sys; print(sys.prefix.endswith("/A/venv"))')"

sqlite3 db 'PRAGMA journal_mode = WAL; CREATE TABLE t (x)'
for _ in 1 2; do
    seq -f 'INSERT INTO t VALUES (%g);' 200 | sqlite3 -cmd '.timeout 20000' db &
done
wait
echo "result: wal $(sqlite3 db 'SELECT count(*) FROM t; PRAGMA integrity_check' | xargs)"

printf 'node_modules/\ntarget/\nvenv/\n' > .gitignore
section commit apply -m tools
diff -r -x .section -x .git -x node_modules -x target -x venv . "$SECTION_HOME/sources/p"
section fs detach
cd "$top"
section fs attach p A
git -C A/repo fsck --strict
echo "result: committed $(section commit status A --json | grep -o '"dirty_count":[0-9]*' | cut -d: -f2)"
