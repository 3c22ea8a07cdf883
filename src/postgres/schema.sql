-- Runs as one transaction. The lock makes silos that start together take turns.
SELECT pg_advisory_xact_lock(hashtext('grainery'), 0);

CREATE TABLE IF NOT EXISTS grainery_schema (version integer NOT NULL);
INSERT INTO grainery_schema SELECT 1 WHERE NOT EXISTS (SELECT FROM grainery_schema);

CREATE TABLE IF NOT EXISTS grainery_rows (
    cluster text COLLATE "C" NOT NULL,
    key bytea NOT NULL,
    etag bigint NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (cluster, key)
);
-- Compressing large values costs more time than the writes it saves.
ALTER TABLE grainery_rows ALTER value SET STORAGE EXTERNAL;

-- Applies a group of batches in order, and returns for each the key of its first false check, or
-- null if it was written. The arrays hold one step each: batch b has its checks up to step
-- check_ends[b], then its writes up to write_ends[b]. A null tag expects no row; a null value
-- deletes. Being one statement, it holds no lock while it waits for a silo.
CREATE OR REPLACE FUNCTION grainery_commit_v1(
    of_cluster text, check_ends integer[], write_ends integer[],
    keys bytea[], etags bigint[], contents bytea[], lock_cluster boolean
) RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    conflicts bytea[] := array_fill(NULL::bytea, ARRAY[cardinality(check_ends)]);
    start integer := 1;
BEGIN
    -- Row locks cannot hold a row absent, so keys are locked by hash, in order.
    IF lock_cluster THEN
        PERFORM pg_advisory_xact_lock(hashtext(of_cluster), 1);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(hashtext(of_cluster), 1);
        PERFORM pg_advisory_xact_lock(hash) FROM (
            SELECT DISTINCT hashtextextended(of_cluster || encode(key, 'hex'), 0) AS hash
            FROM unnest(keys) AS key ORDER BY hash
        ) AS hashes;
    END IF;

    FOR b IN 1 .. cardinality(check_ends) LOOP
        FOR i IN start .. check_ends[b] LOOP
            IF etags[i] IS DISTINCT FROM
                (SELECT etag FROM grainery_rows WHERE cluster = of_cluster AND key = keys[i])
            THEN
                conflicts[b] := keys[i];
                EXIT;
            END IF;
        END LOOP;
        IF conflicts[b] IS NULL THEN
            FOR i IN check_ends[b] + 1 .. write_ends[b] LOOP
                IF contents[i] IS NULL THEN
                    DELETE FROM grainery_rows WHERE cluster = of_cluster AND key = keys[i];
                ELSE
                    INSERT INTO grainery_rows VALUES (of_cluster, keys[i], etags[i], contents[i])
                    ON CONFLICT (cluster, key)
                    DO UPDATE SET etag = excluded.etag, value = excluded.value;
                END IF;
            END LOOP;
        END IF;
        start := write_ends[b] + 1;
    END LOOP;
    RETURN conflicts;
END
$$;
