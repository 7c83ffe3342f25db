CREATE TABLE agents (
    agent_id TEXT PRIMARY KEY,
    name_key TEXT NOT NULL UNIQUE,
    body TEXT NOT NULL
);
CREATE TABLE installations (
    installation_id TEXT PRIMARY KEY,
    body TEXT NOT NULL
);
CREATE TABLE credential_bindings (
    credential_binding_id TEXT PRIMARY KEY,
    installation_id TEXT NOT NULL,
    fs_id TEXT,
    -- Set for a credential that a service's client presents.
    token_hash TEXT UNIQUE,
    expires_at_ms BIGINT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX credential_bindings_by_holder ON credential_bindings (installation_id, fs_id, expires_at_ms);
CREATE TABLE source_profiles (
    name TEXT PRIMARY KEY,
    source_profile_id TEXT NOT NULL
);
CREATE TABLE filesystems (
    fs_id TEXT PRIMARY KEY,
    source_name TEXT NOT NULL UNIQUE,
    ready BIGINT NOT NULL DEFAULT 0,
    -- The highest generation of a policy record.
    generation BIGINT NOT NULL DEFAULT 0,
    -- That of the review rules in force, or 0.
    rules_generation BIGINT NOT NULL DEFAULT 0,
    -- Rises with anything that may change a decision, so that decisions can be cached.
    policy_version BIGINT NOT NULL DEFAULT 0,
    last_seq BIGINT NOT NULL DEFAULT 0,
    mirrored_seq BIGINT NOT NULL DEFAULT 0,
    head_commit_id TEXT,
    -- The private key that seals its records in the backing source, and the owner's signed word for it.
    notary TEXT NOT NULL,
    charter TEXT,
    body TEXT NOT NULL
);
CREATE TABLE commits (
    commit_id TEXT PRIMARY KEY,
    fs_id TEXT NOT NULL,
    height BIGINT NOT NULL,
    agent_id TEXT NOT NULL,
    state TEXT NOT NULL,
    body TEXT NOT NULL,
    -- Identifies the record file as it was written, so that an untouched one need not be parsed again.
    record_stamp TEXT,
    UNIQUE (fs_id, height)
);
CREATE INDEX commits_by_agent ON commits (fs_id, agent_id, height);
CREATE TABLE tags (
    fs_id TEXT NOT NULL,
    name TEXT NOT NULL,
    commit_id TEXT NOT NULL,
    PRIMARY KEY (fs_id, name)
);
CREATE INDEX tags_by_commit ON tags (commit_id);
CREATE TABLE events (
    fs_id TEXT NOT NULL,
    seq BIGINT NOT NULL,
    event_id TEXT NOT NULL UNIQUE,
    body TEXT NOT NULL,
    PRIMARY KEY (fs_id, seq)
);
CREATE TABLE policy_records (
    fs_id TEXT NOT NULL,
    generation BIGINT NOT NULL,
    name TEXT NOT NULL,
    subject TEXT NOT NULL,
    principal TEXT NOT NULL,
    confers BIGINT NOT NULL,
    -- For a revocation, the generation that it ends.
    ends BIGINT,
    -- For a grant or delegation, the generation that ended it.
    ended_by BIGINT,
    body TEXT NOT NULL,
    PRIMARY KEY (fs_id, generation)
);
CREATE INDEX policy_by_subject ON policy_records (fs_id, subject, generation);
CREATE INDEX policy_standing ON policy_records (fs_id, subject) WHERE ends IS NULL AND ended_by IS NULL;
CREATE INDEX policy_by_name ON policy_records (fs_id, name, generation);
CREATE INDEX policy_by_principal ON policy_records (fs_id, principal);
CREATE TABLE proposals (
    proposal_id TEXT PRIMARY KEY,
    fs_id TEXT NOT NULL,
    -- That of the event that announced it.
    seq BIGINT NOT NULL,
    installation_id TEXT NOT NULL,
    is_open BIGINT NOT NULL,
    -- That of the commit that merged it.
    height BIGINT,
    -- Its packs have been freed.
    is_freed BIGINT NOT NULL,
    state TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX proposals_in_order ON proposals (fs_id, seq);
CREATE INDEX proposals_open ON proposals (fs_id, seq) WHERE is_open = 1;
CREATE INDEX proposals_merged ON proposals (installation_id, height);

-- The latest word of each reviewer, and the latest result of each check.
CREATE TABLE verdicts (
    proposal_id TEXT NOT NULL,
    topic TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (proposal_id, topic)
);

CREATE TABLE teams (
    fs_id TEXT NOT NULL,
    name TEXT NOT NULL,
    team_id TEXT NOT NULL,
    PRIMARY KEY (fs_id, name)
);
CREATE TABLE stops (
    fs_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    PRIMARY KEY (fs_id, agent_id)
);
CREATE TABLE rooms (
    fs_id TEXT NOT NULL,
    name TEXT NOT NULL,
    members TEXT NOT NULL,
    PRIMARY KEY (fs_id, name)
);
CREATE TABLE shares (
    share_id TEXT PRIMARY KEY,
    fs_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX shares_by_agent ON shares (agent_id, fs_id);
CREATE TABLE audit (
    fs_id TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    entry_hash TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (fs_id, at_ms, entry_hash)
);
CREATE TABLE invites (
    token_hash TEXT PRIMARY KEY,
    agent_id TEXT NOT NULL,
    expires_at_ms BIGINT NOT NULL
);
CREATE TABLE leases (
    name TEXT PRIMARY KEY,
    token TEXT NOT NULL,
    expires_at_ms BIGINT NOT NULL
);
-- Materializations on a source that cannot keep a paused writer out, until that writer has seen them through.
CREATE TABLE attempts (
    token TEXT PRIMARY KEY,
    fs_id TEXT NOT NULL,
    commit_id TEXT NOT NULL,
    recovered_at_ms BIGINT
);
