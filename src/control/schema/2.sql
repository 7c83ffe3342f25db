-- This is 1 until the objects that version 1 of the store wrote have been converted.
ALTER TABLE filesystems ADD COLUMN store_version BIGINT NOT NULL DEFAULT 1;

-- Trees that are not on the line of history.
CREATE TABLE snapshots (
    snapshot_id TEXT PRIMARY KEY,
    fs_id TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX snapshots_by_fs ON snapshots (fs_id);
-- What refers to a snapshot. The holder is a proposal, or an installation that has given it a name.
CREATE TABLE snapshot_holds (
    fs_id TEXT NOT NULL,
    holder TEXT NOT NULL,
    name TEXT NOT NULL,
    snapshot_id TEXT NOT NULL,
    PRIMARY KEY (fs_id, holder, name)
);
CREATE INDEX snapshot_holds_by_snapshot ON snapshot_holds (snapshot_id);
-- A proposal's body has all the fields of a snapshot's.
INSERT INTO snapshots SELECT 'cmt_' || substr(proposal_id, 5), fs_id, body FROM proposals WHERE is_freed = 0;
INSERT INTO snapshot_holds SELECT fs_id, proposal_id, 'files', 'cmt_' || substr(proposal_id, 5) FROM proposals
    WHERE is_open = 1 OR height IS NOT NULL;
-- Without this column, a process of version 1 that is still running can neither commit, propose nor collect.
ALTER TABLE proposals DROP COLUMN is_freed;

-- The commits that may have changed a path.
CREATE TABLE path_changes (
    fs_id TEXT NOT NULL,
    path_key TEXT NOT NULL,
    height BIGINT NOT NULL,
    PRIMARY KEY (fs_id, path_key, height)
);

-- Packs in a bucket that a paused collection may yet delete, so that nothing may rely on them.
CREATE TABLE retired_packs (
    fs_id TEXT NOT NULL,
    pack_id TEXT NOT NULL,
    PRIMARY KEY (fs_id, pack_id)
);

CREATE TABLE purges (
    fs_id TEXT NOT NULL,
    -- That of the event that announced it.
    seq BIGINT NOT NULL,
    -- Its bytes are gone.
    is_finished BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (fs_id, seq)
);
