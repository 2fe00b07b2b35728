package dev.clmlc;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;

/**
 * A conversation with a language model, in strings. No message can spell a control token.
 *
 * <p>Sending adds the message and an empty answer to the turns, and each piece that the iteration
 * gives is added to that answer. So a cancel, an error or an iteration that you leave all keep the
 * answer so far. The next send, or {@link #setTurns}, cancels an answer that has not ended.
 *
 * <p>Any thread may call anything. The getters never wait; make the other calls off the UI thread.
 */
public final class Chat {
    private final Generator generator;
    private final Tokenizer tokenizer;
    private final TurnMarkers markers;
    private final PromptEncoder encoder;
    private final int[] byteTokens;

    /** For the tokenizer, the turns and the current answer. */
    private final Object lock = new Object();

    private volatile String system;
    private volatile List<String> turns = Collections.emptyList();
    private Answer current;

    /** Tries the tokenizer, and throws if it is not the model's, adds tokens or truncates. */
    public Chat(Generator generator, Tokenizer tokenizer, TurnMarkers markers) {
        this.generator = generator;
        this.tokenizer = tokenizer;
        this.markers = markers;
        encoder = new PromptEncoder(tokenizer, markers, generator.getContext());
        byteTokens = Fields.ids(markers.fields.required("bytes"));
    }

    public String getSystem() {
        return system;
    }

    /** For the messages to come. With null, the default, the template may write its own. */
    public void setSystem(String system) {
        markers.checkSystem(system);
        this.system = system;
    }

    /** The texts of the user and the assistant in turn. The list never changes. */
    public List<String> getTurns() {
        return turns;
    }

    /** Replaces the conversation, to restore, shorten or clear it. */
    public void setTurns(List<String> turns) {
        List<String> copy = new ArrayList<>(turns);
        if (copy.size() % 2 != 0 || copy.contains(null)) {
            throw ClmlcException.argument(
                    "The turns must be pairs of a user's message and its answer, with no null.");
        }
        synchronized (lock) {
            replace(copy, null);
        }
    }

    /** The prompt that {@link #send} would use. The answer gets what it leaves of the context. */
    public int[] encode(String message) {
        synchronized (lock) {
            List<String> texts = with(message);
            // An early cancel leaves a blank answer, which some templates refuse.
            for (int answer = turns.size() - 1; answer > 0; answer -= 2) {
                if (markers.isTooBlank("assistant", texts.get(answer))) {
                    texts.subList(answer - 1, answer + 1).clear();
                }
            }
            return encoder.encode(markers.rendering(system, texts));
        }
    }

    public Generation<String> send(String message) {
        return send(message, new Sampling());
    }

    /**
     * The answer, in pieces that never split a character. If this throws, as it does for a prompt
     * that exceeds the context, nothing has changed.
     */
    public Generation<String> send(String message, Sampling sampling) {
        synchronized (lock) {
            Answer answer = new Answer(generator.generate(encode(message), sampling));
            replace(with(message, ""), answer);
            return answer;
        }
    }

    private List<String> with(String... more) {
        List<String> longer = new ArrayList<>(turns);
        Collections.addAll(longer, more);
        return longer;
    }

    private void replace(List<String> texts, Answer answer) {
        if (current != null && current != answer) current.cancel();
        current = answer;
        turns = Collections.unmodifiableList(texts);
    }

    private final class Answer extends Generation<String> {
        private final Generation<Integer> tokens;
        private final TextStream stream = new TextStream(tokenizer, byteTokens);
        private volatile Ending ending;

        /** It is thrown after the last piece. */
        private ClmlcException fullContext;

        Answer(Generation<Integer> tokens) {
            this.tokens = tokens;
        }

        @Override
        String advance() {
            try {
                while (ending == null) {
                    String piece = step();
                    if (!piece.isEmpty()) return piece;
                }
            } catch (RuntimeException error) {
                ending = Ending.ERROR;
                throw error;
            }
            ClmlcException failure = fullContext;
            fullContext = null;
            if (failure != null) throw failure;
            return null;
        }

        private String step() {
            Integer token = null;
            try {
                token = tokens.advance();
            } catch (ClmlcException error) {
                if (error.getKind() != ClmlcException.Kind.CONTEXT) throw error;
                fullContext = error;
            }
            synchronized (lock) {
                if (current != this) {
                    fullContext = null;
                    ending = Ending.CANCELLED;
                    return "";
                }
                String piece = token == null ? stream.flush() : stream.push(token);
                List<String> texts = with();
                texts.set(texts.size() - 1, texts.get(texts.size() - 1) + piece);
                replace(texts, this);
                ending = tokens.getEnding();
                return piece;
            }
        }

        @Override
        public void cancel() {
            tokens.cancel();
        }

        @Override
        public Ending getEnding() {
            return ending;
        }
    }
}
